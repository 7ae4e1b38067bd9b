"""The backward pass of meta/backward.py: one kernel, which is launched once in each of its roles.

ROWS     prepares a few numbers for each query, and in fp8 the codes of Q and dO.
KEYS     owns a tile of keys, and sums dK and dV over the queries of every head that sees them.
QUERIES  owns a tile of queries, and sums dQ over their keys.
MASK     owns a tile of the mask's gradient, and sums dS over whatever the mask broadcasts to.

The last three share one step, and each rebuilds P. No sum has two owners, so every run gives the same bits.
"""
