// Lets a kernel start while the one before it in the stream is still running (sm90 and newer). This takes effect
// only if the later kernel was launched as a dependent.
#pragma once
#include "ptx/types.cuh"

DEVICE void let_next_grid_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// What the previous kernel wrote may be read after this, with ordinary loads: __ldg can be moved above it.
DEVICE void await_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Keeps the compiler from putting off the work on a 64-bit value until after such a wait.
template <class T>
DEVICE void settle(T& value) { asm volatile("" : "+l"(value)); }
