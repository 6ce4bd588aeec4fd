"""Image processing: decoding and resizing the input images, VAE tiling, and pasting back after inpainting."""
