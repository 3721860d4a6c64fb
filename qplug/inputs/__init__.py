"""What models are fed: batches, text from files, and the trajectories of diffusion pipelines."""
