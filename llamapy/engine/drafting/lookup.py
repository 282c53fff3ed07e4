"""Prompt lookup: if the last few tokens have occurred before, guess what followed them then."""

from .draft import NO_GUESS, Guess, RunningAverage

MAX_MATCH = 16  # tokens. Longer matches share the acceptance rate of this length


class PromptLookup:
    """Every new token shows whether it would have been right, so it learns even while nothing is drafted."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that searching is a string method
        self._matched = 0  # how many of the last tokens also occur earlier in the text
        self._source = 0  # where that earlier match ends, and the draft is copied from
        self._copied_to = 0  # where the last long match ended
        # For matches of 0, 1, 2 to 3, 4 to 7, 8 to 15 and more tokens.
        self._rates = [RunningAverage(expected) for expected in (0, 0.1, 0.3, 0.6, 0.75, 0.9)]

    def follow(self, tokens: list[int]) -> None:
        """They have grown since the last call."""
        if not self._text:
            self._text, self._matched = "".join(map(_character, tokens)), MAX_MATCH
            self._search()
        for token in tokens[len(self._text) :]:
            self._add(_character(token))

    def guess(self, tokens: list[int], draft: list[int]) -> Guess:
        # A short loop runs on into the draft itself.
        *copied, token = (tokens[self._source : self._source + len(draft) + 1] + draft)[: len(draft) + 1]
        if not self._matched or copied != draft:
            return NO_GUESS
        return Guess(self._rates[min(self._matched + len(draft), MAX_MATCH).bit_length()].value, token)

    def _add(self, character: str) -> None:
        self._text += character
        hit = self._matched > 0 and self._text[self._source] == character
        self._rates[self._matched.bit_length()].add(hit)
        self._matched = min(self._matched + 1, MAX_MATCH)
        if hit and self._matched >= 8:
            self._source = self._copied_to = self._source + 1
        else:
            self._search()

    def _search(self) -> None:
        """Shorten the match until it is found. After a small edit, copying goes on where it stopped."""
        text, matched = self._text, min(self._matched, len(self._text) - 1)
        while matched and (start := text.rfind(text[-matched:], 0, -1)) < 0:
            matched -= 1
        if matched and self._copied_to:
            resumed = text.find(text[-matched:], max(self._copied_to - matched, 0), -1)
            start = start if resumed < 0 else resumed
        self._matched, self._source = matched, start + matched if matched else 0


def _character(token: int) -> str:
    return chr(token % 0x110000)
