"""What happens to versions once they are stored: labels, proof, copies and clean-up."""
