"""Calls on a KV cache. A call is up to five launches, which `steps.py` makes in this order:

- `survey.py` checks each sequence, and cuts the work into jobs by the lengths on the device.
- `append.py` stores the new keys and values.
- `../rotary.py` turns the queries.
- `attend.py` takes each tile of query rows past one piece of its keys.
- `merge.py` joins the pieces, and writes the rows that had no job.
"""
