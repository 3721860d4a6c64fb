"""ComfyUI's single files: their names, their schemes and their writer."""
