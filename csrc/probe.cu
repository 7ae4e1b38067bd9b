// The kernel of the probe's experiments: it counts its own runs.
struct ProbeParams {
  int* runs;
};

extern "C" __global__ void NAMED(attn_probe)(const ProbeParams p) { ++*p.runs; }
