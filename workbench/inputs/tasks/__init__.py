"""lm-eval's tasks, as token ids. Only this folder imports lm-eval, which is an optional extra."""
