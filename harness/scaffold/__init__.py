"""What `golden init` writes. It only adds: no file and no setting is replaced."""
