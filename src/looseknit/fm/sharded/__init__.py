"""A model whose features are spread over workers. Only this part of `fm` imports torch."""
