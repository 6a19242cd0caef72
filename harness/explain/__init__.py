"""Turns two sets of bits into words: for verdicts, `golden diff`, history and `tensor_snapshot`."""
