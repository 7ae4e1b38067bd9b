"""Published models on the integration and on SDPA. `python -m tests.transformers_pretrained` prints the figures."""

from pydoc_data.topics import topics

import torch
from matplotlib import cbook, image
from torch._dynamo.utils import counters

from .ops_helpers import relative_error
from .transformers_models import register, transformers

LANGUAGE, VISION, SPEECH = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small", "openai/whisper-tiny"
PRECISIONS = "exact", "int8", "int8_fp8"
_CLASSES = {LANGUAGE: "AutoModelForCausalLM", VISION: "AutoModel", SPEECH: "AutoModelForSpeechSeq2Seq"}
_QUESTIONS = "Why is the sky blue?", "Hi", "Name three rivers of Europe, and say which sea each of them flows into."


def load(name, device):
    return getattr(transformers, _CLASSES[name]).from_pretrained(name, dtype=torch.float32).to(device)


def at(model, precision):
    if precision != "sdpa":
        register(precision, precision=precision)
    model.set_attn_implementation(precision)
    return model


def prompts(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    how = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    return dict(tokenizer.apply_chat_template(chats, **how).to(device))


def prose(device, windows, length):
    """Chapters of the language reference, which ships with Python for `help()`."""
    text = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE)
    ids = tokenizer(text, truncation=True, max_length=windows * length, return_tensors="pt").input_ids
    return ids.view(windows, length).to(device)


def photograph(device):
    """Matplotlib's sample portrait of Grace Hopper, a U.S. Navy photograph, in 32 × 32 patches."""
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))[:448, 32:480] / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return {"pixel_values": pixels.permute(2, 0, 1)[None].to(device)}


def sound(device):
    """No dependency ships speech. This is 30 s of a voice-like tone that glides and pulses, over faint noise."""
    time = torch.arange(30 * 16_000, dtype=torch.float64) / 16_000
    phase = 2 * torch.pi * (140 * time + 8 * torch.sin(4 * time))
    wave = (
        sum(torch.sin(n * phase) * torch.cos(n * time).square() / n for n in range(1, 20)) * torch.sin(9 * time).relu()
    )
    wave = wave / 5 + torch.randn(time.shape, generator=torch.Generator().manual_seed(0)) / 1000
    features = transformers.WhisperFeatureExtractor()(wave.numpy(), sampling_rate=16_000, return_tensors="pt")
    start = torch.tensor([[50258, 50259, 50359, 50363, 440, 1702, 6292, 21026]])  # the English prompt, and four words
    return {"input_features": features.input_features.to(device), "decoder_input_ids": start.to(device)}


INPUTS = {LANGUAGE: prompts, VISION: photograph, SPEECH: sound}


@torch.no_grad()
def perplexity(model, windows):
    return torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in windows.split(1)]).mean().exp().item()


@torch.no_grad()
def errors(model, inputs, precisions=PRECISIONS):
    """Relative L1 error against SDPA. For Whisper it is the larger of the encoder's and the logits'."""

    def outputs(precision):
        result = at(model, precision)(**inputs)
        return [result[name] for name in result if name.endswith(("last_hidden_state", "logits"))]

    want = outputs("sdpa")
    return {precision: max(map(relative_error, outputs(precision), want)) for precision in precisions}


@torch.no_grad()
def trace(model, inputs):
    """The number of graph breaks, and the number of our calls in the graphs."""
    torch.compiler.reset()
    counters.clear()
    targets = []

    def compiler(graph, examples):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compile(model, backend=compiler)(**inputs)
    return sum(counters["graph_break"].values()), targets.count("attn.sage")


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, make_inputs in INPUTS.items():
        model, inputs = load(name, device), make_inputs(device)
        print(name)
        if name == LANGUAGE:
            windows = prose(device, 4, 2048)
            print("  perplexity", {p: round(perplexity(at(model, p), windows), 4) for p in ("sdpa", *PRECISIONS)})
        else:
            print("  error", {precision: f"{error:.2e}" for precision, error in errors(model, inputs).items()})
        print("  graph breaks and calls", {p: trace(at(model, p), inputs) for p in ("sdpa", "exact")}, flush=True)


if __name__ == "__main__":
    main()
