"""Rows become examples: conversations, texts, preference pairs or prompts."""
