"""Is it unchanged, and is it right? Verdicts, and the words that explain them."""
