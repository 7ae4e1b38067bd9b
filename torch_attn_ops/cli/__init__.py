"""The commands of `python -m torch_attn_ops`, and the measurements behind them."""
