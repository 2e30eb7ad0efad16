"""Ordinary names to PersonX, PersonY and PersonZ, which is all that ATOMIC knows, and back."""

import re
from dataclasses import dataclass

ROLES = ("PersonX", "PersonY", "PersonZ")
# The gender-neutral names that SocialIQA uses.
NEUTRAL_NAMES = """
Addison Alex Ash Aubrey Austin Bailey Cameron Carson Casey Jan Jesse Jordan Kai Kendall Lee Quinn Remy Riley
Robin Sasha Skylar Sydney Taylor Tracy
"""
_COMMON_NAMES = """
Adam Ahmed Aisha Ali Alice Amanda Amir Amy Ana Andrew Anna Anne Anthony Ben Beth Bob Brian Carlos Carol
Charles Charlie Chen Chris Claire Dan Daniel Dave David Diego Elena Elizabeth Emily Emma Eric Eva Fatima
Frank George Hannah Harry Helen Henry Ivan Jack Jake James Jane Jason Jennifer Jenny Jessica Jill Jim Joe
John Jose Joseph Juan Julia Karen Kate Kevin Kim Laura Leo Liam Linda Lisa Lucas Lucy Luis Maria Mark Mary
Matt Matthew Max Maya Mei Mia Michael Mike Mohammed Nancy Nick Nina Noah Olga Oliver Olivia Omar Paul Peter
Priya Rachel Raj Richard Robert Ryan Sally Sam Sara Sarah Sofia Sophie Steve Sue Susan Thomas Tim Tom Wei
William Yuki Zoe
"""
_KNOWN = re.compile(rf"\b(?:{'|'.join([*NEUTRAL_NAMES.split(), *_COMMON_NAMES.split()])})\b")
_NOT_NAMES = """
A An The This That These Those My Our Your His Her Its Their He She It We They You Some Many All Each Every
One Two Someone Somebody Something Everyone Everybody Nobody People There What Who When While As After
Before Because Since If In On At During For With Without Today Yesterday
"""
# Any other capitalised first word counts as a name when a verb seems to follow it.
_SUBJECT = re.compile(
    rf"\s*(?!(?:{'|'.join(_NOT_NAMES.split())}|\w+ing)\b)(\w+) "
    r"(?:[a-z]+(?:s|ed)|had|did|got|went|made|took|gave|told|saw|met|bought|found|left|lost|won|ran|ate)\b"
)
_ROLE = re.compile(r"\bperson ?([xyz])\b", re.IGNORECASE)


@dataclass(frozen=True)
class Cast:
    """The people in a text, in order of appearance: the first one is PersonX."""

    role_of: dict[str, str]

    @classmethod
    def of(cls, text: str) -> "Cast":
        subject = _SUBJECT.match(text)
        first = [subject[1]] if subject and subject[1].istitle() else []
        taken = {_role(match) for match in _ROLE.finditer(text)}
        free = [role for role in ROLES if role not in taken]
        return cls(dict(zip(dict.fromkeys(first + _KNOWN.findall(text)), free, strict=False)))

    def to_roles(self, text: str) -> str:
        return re.sub(r"\w+", lambda word: self.role_of.get(word[0], word[0]), _ROLE.sub(_role, text))

    def to_names(self, text: str) -> str:
        name_of = {role: name for name, role in self.role_of.items()}
        return _ROLE.sub(lambda match: name_of.get(_role(match), _role(match)), text)


def _role(match: re.Match[str]) -> str:
    return f"Person{match[1].upper()}"
