"""What the three TileLang backends have in common. Works from TileLang 0.1.9 on."""
