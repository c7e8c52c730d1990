"""What a fused model consists of, and what runs when it is called."""
