"""docs/examples/train_gpt.py, at a size that a CPU trains in seconds."""

import random
import re

import pytest
import torch
import train_gpt

TINY = ["--device", "cpu", "--width", "64", "--layers", "1", "--tokens", "16", "--batch", "4"]
SDPA = train_gpt.ATTENTIONS["sdpa"]


def test_every_attention_trains_to_sdpas_loss_and_is_plotted(tmp_path, capsys):
    train_gpt.main([*TINY, "--steps", "20", "--plot", str(tmp_path / "losses.svg")])
    rows = re.findall(r"^(\w+) +([\d.]+) +(\S+)% +([\d.]+) +(\S+)% ", capsys.readouterr().out, re.M)
    assert [row[0] for row in rows] == ["sdpa", "flash", "sage_int8", "sage_int8_fp8", "fp8"]
    for name, final, final_distance, held_out, held_out_distance in rows:
        assert max(float(final), float(held_out)) < 5  # guessing gives log(256) = 5.55
        assert max(abs(float(final_distance)), abs(float(held_out_distance))) < 1
        assert f"<!-- {name} -->" in (tmp_path / "losses.svg").read_text(encoding="utf-8")
    assert len({row[1:] for row in rows}) > 1


def test_runs_repeat_and_the_loss_depends_on_the_gradients_of_the_scores():
    words = random.Random(0).choices([b"abcd", b"badc", b"cadb", b"dbac", b"acbd", b"dcab"], k=2000)
    torch.manual_seed(0)
    data, start = (
        train_gpt.split(b"".join(word * 2 + b" " for word in words), 100, 8, 32, "cpu"),
        train_gpt.GPT(64, 1, 32),
    )

    def broken(q, k, v, is_causal):
        return SDPA(q.detach(), k.detach(), v, is_causal=is_causal)

    first, worse, again = (train_gpt.train(start, attend, data, torch.float32) for attend in (SDPA, broken, SDPA))
    assert torch.equal(first.losses, again.losses)
    assert worse.held_out > 1.1 * first.held_out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.txt"], "gone.txt"),
        (["short.txt"], "has 5 bytes; with 16 tokens it needs 170"),
        (["--width", "100"], "a multiple of 64"),
        (["--steps", "0"], "must be positive"),
        (["--plot", "nowhere/losses.png"], "in an existing folder"),
    ],
)
def test_bad_arguments_are_refused_before_training(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_bytes(b"hello")
    with pytest.raises(SystemExit):
        train_gpt.main([*TINY, *arguments])
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""
