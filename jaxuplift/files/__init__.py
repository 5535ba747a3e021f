"""What is saved, and what is sent to the other party."""
