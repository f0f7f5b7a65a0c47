"""The kinds of document, such as text, chat and pair: how each is made from a row and encoded."""
