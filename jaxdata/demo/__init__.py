"""A tiny model and a training loop for any pipeline, and the tour that `jaxdata demo` gives with them."""
