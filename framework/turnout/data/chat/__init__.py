"""Conversations: from the rows of a table, through a chat template, to token ids with the assistant's turns marked."""
