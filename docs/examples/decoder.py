"""Generate text greedily on a paged KV cache: with one captured step, and again under torch.compile.

pip install ".[examples]"
python docs/examples/decoder.py "What is the capital of France?" "Write a haiku about rain."

The model is in decoder_model.py, and the cache in decoder_cache.py.
"""

import argparse
import itertools
import math
from collections.abc import Callable

import torch
from decoder_cache import PagedCache
from decoder_model import Llama, load
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Explain in two sentences why the sky is blue.", "Count to five."]

Step = Callable[[], Tensor]  # reads the last tokens and the cache from fixed tensors, and gives the logits


def eager(step: Step) -> Step:
    return step


def captured(step: Step) -> Step:
    # One run outside the capture compiles the kernels. The replay then writes the same slots again.
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def compiled(step: Step) -> Step:
    return torch.compile(step, mode="reduce-overhead", fullgraph=True)


MODES = {"eager": eager, "captured": captured, "compiled": compiled}


@torch.no_grad()
def generate(
    model: Llama,
    prompts: list[list[int]],
    max_new: int,
    mode: Callable[[Step], Step] = eager,
    page_size: int = 16,
    pages: int | None = None,
) -> list[list[int]]:
    """Each prompt's continuation, up to its end token or `max_new` tokens. By default `pages` cannot run out."""
    if not prompts or not all(prompts) or max_new < 1:
        raise ValueError("there must be a prompt, none may be empty, and max_new must be at least 1")
    device, dtype = model.lm_head.weight.device, model.lm_head.weight.dtype
    counts = [len(prompt) for prompt in prompts]
    limits = [count + max_new - 1 for count in counts]  # the last token is never stored
    if pages is None:
        pages = sum(math.ceil(limit / page_size) for limit in limits)
    cache = PagedCache(model.config, len(prompts), max(limits), pages, page_size, device, dtype)

    # The prompts go in packed, end to end, with no padding.
    cache.make_room(counts)
    packed = torch.tensor([token for prompt in prompts for token in prompt], device=device)
    cu_seqlens = torch.tensor([0, *itertools.accumulate(counts)], device=device, dtype=torch.int32)
    last = model(packed, cache, cu_seqlens).argmax(-1, keepdim=True)

    answers: list[list[int]] = [[] for _ in prompts]
    running, step = set(range(len(prompts))), None
    while True:
        for row, (token,) in enumerate(last.tolist()):
            if row in running:
                answers[row].append(token)
                if token in model.config.end_tokens or len(answers[row]) == max_new:
                    running.remove(row)
                    cache.release(row)
        if not running:
            return answers
        cache.make_room([int(row in running) for row in range(len(prompts))])
        step = step or mode(lambda: model(last, cache))
        last.copy_(step().argmax(-1, keepdim=True))


def main() -> None:
    from transformers import AutoTokenizer

    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16" if has_gpu else "float32"
    )
    parser.add_argument("--max-new", type=int, default=48, help="tokens for each prompt, at most")
    parser.add_argument("--mode", choices=MODES, help="run only this one")
    args = parser.parse_args()
    if args.mode == "captured" and not has_gpu:
        parser.error("--mode captured needs a GPU")

    model = load(args.model, "cuda" if has_gpu else "cpu", getattr(torch, args.dtype))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in args.prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        prompts = tokenizer(args.prompts)["input_ids"]
    for mode in [args.mode] if args.mode else ["captured" if has_gpu else "eager", "compiled"]:
        print(f"[{mode}]", flush=True)
        for text, answer in zip(args.prompts, generate(model, prompts, args.max_new, MODES[mode]), strict=True):
            print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
