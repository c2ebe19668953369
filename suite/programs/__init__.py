"""Programs in the style of Keras' examples, to try the README's lines on."""
