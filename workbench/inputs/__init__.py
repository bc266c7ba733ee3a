"""From prompts and chats to token ids."""
