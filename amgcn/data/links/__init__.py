"""The data of link prediction: its links, the possible pairs, splits, and node inputs."""
