"""Is it unchanged, and is it right? Pure functions, which open no file, launch nothing and word no report."""
