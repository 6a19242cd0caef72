"""Takes cells to verdicts. Only here do the stages meet."""
