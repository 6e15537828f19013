"""Finds the causes whose signatures appear in a text, in constant memory."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from clusterproof.diagnose import scheduler
from clusterproof.diagnose.causes import Advice, Cause, Signature, catalogue
from clusterproof.diagnose.pieces import CONTEXT, Piece, pieces_of
from clusterproof.programs.runtime.redaction import redact

MOST_LINES = 3
MOST_SUBJECTS = 50


class Match(NamedTuple):
    weight: int
    number: int  # of its line
    line: str
    host: str
    signature: Signature


@dataclass
class Suspect:
    cause: Cause
    matches: dict[tuple[int, str], Match] = field(default_factory=dict)  # the first, by signature and subject

    @property
    def weight(self) -> int:
        return max(match.weight for match in self.matches.values())

    @property
    def best_lines(self) -> set[int]:
        return {match.number for match in self.matches.values() if match.weight == self.weight}

    @property
    def lines(self) -> list[str]:
        return list(dict.fromkeys(match.line for match in self.matches.values()))

    @property
    def hosts(self) -> list[str]:
        return sorted({match.host for match in self.matches.values() if match.host and match.weight == self.weight})

    @property
    def evidence(self) -> list[str]:
        strongest = sorted(self.matches.values(), key=lambda match: (-match.weight, match.number))
        return list(dict.fromkeys(f"line {match.number}: {match.line}" for match in strongest))[:MOST_LINES]

    def advice(self, launchers: Sequence[str] = ()) -> Advice:
        """For its strongest signature: of those, the first with a remedy of its own, since that says most."""
        strongest = [match.signature for match in self.matches.values() if match.weight == self.weight]
        return self.cause.advice([*(one.remedy for one in strongest), *launchers])

    def keeping(self, is_kept: Callable[[Match], bool]) -> "Suspect":
        return Suspect(self.cause, {key: match for key, match in self.matches.items() if is_kept(match)})

    def read(self, piece: Piece, is_the_end: bool = False) -> None:
        """`is_the_end` marks the last lines of a log that just stops, which have signatures of their own."""
        cause = self.cause
        cleared: dict[str, int] = {}
        for signature in () if is_the_end else cause.cleared_by:
            cleared |= {self._subject(line): position for position, line, _ in _matching(piece, signature)}
        self.matches = {key: match for key, match in self.matches.items() if _cleared_at(cleared, key[1]) < 0}
        for index, signature in enumerate(cause.signatures):
            if ((index, "") in self.matches and not cause.subject) or (signature.role == "last") != is_the_end:
                continue
            for position, line, host in _matching(piece, signature):
                key = index, self._subject(line)
                weight = scheduler.weights(line).get(cause.id) if scheduler.SUMMARY.search(line) else signature.weight
                if weight and position > _cleared_at(cleared, key[1]) and key not in self.matches:
                    self.matches[key] = Match(weight, piece.number_at(position), redact(line), host, signature)
                    if not cause.subject or len(self.matches) > MOST_SUBJECTS:
                        break

    def _subject(self, line: str) -> str:
        found = self.cause.subject and self.cause.subject.search(line)
        return found[1] if found else ""


def _cleared_at(cleared: dict[str, int], subject: str) -> int:
    """The position of the last line that clears `subject`, or -1. An empty subject matches every subject."""
    return max((at for about, at in cleared.items() if about == subject or not (about and subject)), default=-1)


def _matching(piece: Piece, signature: Signature) -> Iterator[tuple[int, str, str]]:
    """The position, the line and the host of each match."""
    needle, text = signature.text.encode(), piece.text
    position = piece.folded.find(needle) if piece.may_hold(signature.text) else -1
    while position >= 0:
        before = text[max(0, position - CONTEXT) : position].rpartition("\n")[2]
        after = text[position : position + CONTEXT].split("\n")[: signature.lines]
        # Drop words cut at either end: redaction might not recognise part of a secret.
        start = before.partition(" ")[2] if len(before) == CONTEXT else before
        end = "\n".join(after)
        end = (end.rpartition(" ")[0] or end[: len(needle)]) if len(end) == CONTEXT else end
        line = re.sub(r"\s*\n\s*", " ", start + end).strip()
        found = signature.pattern.search(line) if signature.pattern else None
        if found or not signature.pattern:
            yield position, line, (found and found.groupdict().get("host")) or ""
        position = piece.folded.find(needle, position + max(len(after[0]), len(needle)))


def suspects(log: Iterable[str], ruled_out: Collection[str] = ()) -> list[Suspect]:
    """The causes that the pieces of a log point to, likeliest first."""
    candidates = [Suspect(cause) for cause in catalogue().values() if cause.id not in ruled_out]
    for piece in pieces_of(log):
        for suspect in candidates:
            suspect.read(piece)
    return likeliest(candidates)


def likeliest(candidates: Iterable[Suspect]) -> list[Suspect]:
    found = [suspect for suspect in candidates if suspect.matches]
    # Any failing job prints some low-weight signatures, so only the causes with the highest weight are listed.
    strongest = max((suspect.weight for suspect in found), default=0)
    likely = [suspect for suspect in found if suspect.weight == strongest]
    likely = [suspect for suspect in likely if not suspect.cause.symptom] or likely
    return sorted(likely, key=lambda s: (-len(s.best_lines), min(s.best_lines), not s.cause.common))


def certain_cause(text: str) -> Cause | None:
    """The likeliest cause with a unique (weight 3) signature in `text`, if any."""
    return next((suspect.cause for suspect in suspects([text]) if suspect.weight == 3), None)
