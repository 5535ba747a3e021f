"""Tables that stay where they are, and the engines that run a function over their batches."""
