"""A page for trying fine-tunes side by side, on Gradio."""
