"""Pictures of models and answers. They need Matplotlib."""
