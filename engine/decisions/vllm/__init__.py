"""What is particular to starting vLLM: its versions, its options and its failures."""
