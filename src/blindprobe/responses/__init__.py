"""Parsing and interpretation of a victim's responses, shared by `audit`, `check` and `replay`.

A `Response` holds the labels and scores as received. `inference.py` infers the victim's `ResponseSchema` from a few
responses. The schema decodes each response into `VisibleScores` on a common scale, and an `Access` removes the part
that the threat model withholds from the attacker.
"""
