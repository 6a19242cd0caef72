"""From cells to programs, with no GPU: pooled lowering, batched compiles and the cache."""
