"""What users write: cases, references, policies and faults, and the cells that follow from them."""
