"""The snapshot folder: tensor files named by content, and the ledgers that give them meaning."""
