"""From the treatment side to each population's rates and their errors."""
