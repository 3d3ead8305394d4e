"""The choices that are made about an example. Each is one step that gives the example's new lengths."""
