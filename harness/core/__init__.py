"""The records through which the stages meet, and what every one of them needs."""
