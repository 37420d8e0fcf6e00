"""Which scan a name in a table, or the name of a label file, stands for."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.identities import patient_hash, text_hash
from lungdet.labels.tables.retyped import RetypedNames
from lungdet.labels.words import IMAGE_WORDS, MASK_WORDS, READER, meaning, words
from lungdet.records import Source
from lungdet.row_keys import scan_key
from lungdet.scans.discovery import plain_id, series_uid, without_unreadable_files
from lungdet.scans.formats import stem
from lungdet.scans.series import read_frames

LABEL_SUFFIX = re.compile(
    r"(\.mrk)?\.(json|xml|dcm|[af]?csv|tsv|txt|xlsx|mrb)$|(?<=[^.])\.[a-z]\w{0,4}$", re.IGNORECASE
)
PSEUDONYM = re.compile(r"scan-\d{5,}")
_ABSOLUTE = re.compile(r"/|[a-z]:/")
_LONGEST_NUMBER = 16  # digits
CHANNEL = re.compile(r"_0000$")  # nnU-Net and nnDetection add it to a scan's name, and not to its mask's

Index = dict[str, list[Source]]


class ScanNames:
    """Looks scans up by id, file, folder, PatientID or number. Without a `root`, the scans are known by id alone.

    `pseudonyms` are further names, from the key.
    """

    def __init__(
        self, sources: Sequence[Source], root: Path | None, pseudonyms: Mapping[str, Source] | None = None
    ) -> None:
        self.pseudonyms = pseudonyms or {}
        self.sources, self.has_files = list(sources), root is not None
        self._root = _key(str(root.absolute())) if root else ""
        self._by_id: Index = defaultdict(list)
        self._by_path: Index = defaultdict(list)
        self._by_patient: Index = defaultdict(list)
        self._by_number: Index = defaultdict(list)
        self._by_core: Index = defaultdict(list)
        self._by_study: Index = defaultdict(list)
        for source in sources:
            ids = {source.scan_id, plain_id(source.scan_id), series_uid(source.scan_id)}
            for name in {*map(_key, ids), scan_key(source.scan_id)}:
                self._by_id[name].append(source)
            if root:
                for name in set(self._path_names(source)):
                    self._by_path[name].append(source)
            if source.patient:
                for name in {source.group, source.patient_hashes[0]}:
                    self._by_patient[name].append(source)
            if source.files and source.study:
                self._by_study[source.study].append(source)
            own_name = self._own_name(source)
            for name in {_core(words(own_name)), _core(words(CHANNEL.sub("", own_name)))}:
                self._by_core[name].append(source)
            numbers = re.findall(r"\d+", CHANNEL.sub("", own_name)) or re.findall(r"\d+", own_name)
            if len(numbers) == 1:
                self._by_number[numbers[0].lstrip("0")].append(source)
        for pseudonym, source in self.pseudonyms.items():
            for name in (pseudonym, scan_key(pseudonym)):
                if source not in self._by_id[name]:
                    self._by_id[name].append(source)

    def find(self, name: str) -> list[Source]:
        """Every scan that has exactly this name: more than one makes it ambiguous."""
        if found := self._by_id.get(_key(name)):
            exact = [source for source in found if source.scan_id == name or source is self.pseudonyms.get(name)]
            return exact or found
        by_path = self._by_path.get(self._below_root(name), [])
        patient = Source(name, Path(), patient=patient_hash(name))
        by_patient = self._by_patient.get(patient.group) or self._by_patient.get(patient.patient_hashes[0], [])
        return without_unreadable_files(list(dict.fromkeys(by_path + by_patient)))

    def find_series(self, uid: str) -> list[Source]:
        """The scans of a DICOM series. A converted LIDC-IDRI scan is known by its patient's name too."""
        return self.find(uid) or self._converted.get(text_hash(uid), [])

    @cached_property
    def _converted(self) -> Index:
        found = defaultdict(list)
        for source in self.sources:
            if not source.files:
                for identity in source.identities:
                    found[identity].append(source)
        return found

    def find_study(self, uid: str) -> list[Source]:
        """The DICOM scans of a study. If it has none here, all: a label file may have a study of its own."""
        return self._by_study.get(uid) or [source for source in self.sources if source.files]

    def find_slice(self, uid: str) -> list[tuple[Source, Path]]:
        """The scans that hold a SOPInstanceUID, each with that slice's file."""
        return self._slices.get(uid, [])

    @cached_property
    def _slices(self) -> dict[str, list[tuple[Source, Path]]]:
        found = defaultdict(list)
        for source in self.sources:
            with suppress(LungdetError):  # reading the scan will raise it again
                for uid, file in {frame.uid: frame.path for frame in read_frames(source)}.items():
                    found[uid].append((source, file))
        return found

    def find_row(self, name: str) -> list[Source]:
        """As `find`, or else by the file's name in another format, or by number: 1 means LNDb-0001."""
        found = self.find(name)
        bare = stem(_key(name))
        if not found and bare != _key(name):
            found = self.find(bare)
            if not found and (_ABSOLUTE.match(bare) or not self.has_files):  # the scans may have lain elsewhere
                found = self._by_id.get(bare.rpartition("/")[2], [])
        return found or self.find(f"{name}_0000") or self.find_number(name)

    def find_retyped(self, cell: str) -> list[Source]:
        """Every scan whose id, folder or PatientID a spreadsheet may have turned into `cell`."""
        found = self._retyped.find(cell)
        if cell.isdecimal() and self._by_patient:  # PatientIDs are known only as hashes, so their zeros must be tried
            for digits in range(len(cell) + 1, _LONGEST_NUMBER + 1):
                found += self._by_patient.get(text_hash(cell.zfill(digits)), [])
        return list(dict.fromkeys(found))

    @cached_property
    def _retyped(self) -> RetypedNames:
        return RetypedNames((name, s) for s in self.sources for name in {s.scan_id, *self._folder_names(s)})

    def _folder_names(self, source: Source) -> list[str]:
        """The folders between the root and the scan."""
        if not self.has_files:
            return []
        parts = self._path_parts(source)[1:]
        return parts if source.files else parts[:-1]

    def find_number(self, name: str) -> list[Source]:
        """The scans whose name holds this number and no other, whatever its leading zeros."""
        number = re.fullmatch(r"'?0*(\d*)(\.0)?", name)
        return self._by_number.get(number[1], []) if number and name else []

    def find_file(self, file: Path, folder: Path, extras: Sequence[str] = (), by_number: bool = True) -> list[Source]:
        """The scans that a label file under `folder` may be for, by its own name or that of a folder above it.

        `extras` are names of classes and structures, which may follow the scan's name. `by_number` says whether a name
        that is only a number counts.
        """
        name = label_stem(file)
        bare = re.sub(rf"[._ -]({MASK_WORDS.pattern})$", "", name, flags=re.IGNORECASE)
        if PSEUDONYM.fullmatch(bare):  # its number is not that of a scan
            return self.find(bare)
        parts = [stem(part) for part in file.parent.relative_to(folder).parts]
        tails = [parts[start:] for start in range(len(parts) + 1)]
        named = self._find_first("/".join([*tail, own]) for tail in tails for own in (name, bare, f"{bare}_0000"))
        if not named and "~" in name:  # it may end with the hash of the scan's id
            named = self._by_id.get(name[-9:], [])
        name_counts = by_number or not name.isdecimal()
        if len(named) == 1 and name_counts:
            return named
        runs = ("/".join(parts[start:stop]) for stop in range(len(parts), 0, -1) for start in range(stop))
        in_folder = self._find_first(runs)
        if not name_counts:
            return in_folder
        name_words = words(READER.sub(" ", name))
        named = named or self._find_by_words(name_words, extras)
        if both := [source for source in named if source in in_folder]:
            return both
        if len(in_folder) == 1:
            return in_folder
        if named or in_folder:
            return named or in_folder
        if not _is_description(name_words, extras):
            return self.find_number(name)
        # Only a word such as "mask": the given folder may be named after the scan, or there may be only one.
        if not _is_description(words(READER.sub(" ", " ".join(parts))), extras):
            return []
        only_scan = self.sources if self.has_files and len(self.sources) == 1 else []
        return self.find(folder.absolute().name) or only_scan

    def describes(self, file: Path, source: Source) -> str:
        """What a label file's name says beside the name of its scan: "gtv 1" for `a_mask_GTV-1.nii.gz`."""
        own = set(words(f"{source.scan_id} {self._own_name(source)}"))
        rest = words(READER.sub(" ", label_stem(file)))
        while rest and (rest[0] in own or _is_role(rest[0])):
            del rest[0]
        return " ".join(word for word in rest if not _is_role(word)) if any(map(str.isalpha, rest)) else ""

    def _find_first(self, names: Iterable[str]) -> list[Source]:
        return next(filter(None, map(self.find, names)), [])

    def _find_by_words(self, name: list[str], extras: Sequence[str]) -> list[Source]:
        """`label0001` is for `img0001`, `a_seg` for `a_ct`, and `a_nodule2` for `a`."""
        for stop in range(len(name), 0, -1):
            core = _core(name[:stop])
            if core and core in self._by_core and _is_description(name[stop:], extras):
                return self._by_core[core]
        return []

    def _own_name(self, source: Source) -> str:
        """The file's name or, for DICOM, that of the top folder: the others are named after dates and protocols."""
        if not (source.files and self.has_files):
            return plain_id(source.scan_id)
        return stem(self._path_parts(source)[:2][-1])

    def _path_parts(self, source: Source) -> list[str]:
        return self._below_root(str(source.path.absolute())).split("/")

    def _below_root(self, path: str) -> str:
        """A path from the folder that holds the root, so that the root's own name counts as a folder."""
        return _key(path).removeprefix(self._root.rpartition("/")[0] + "/")

    def _path_names(self, source: Source) -> Iterator[str]:
        """Every run of consecutive parts of the scan's path, and a slice's name, bare or from the root."""
        parts = self._path_parts(source)
        for start in range(len(parts)):
            for stop in range(start + 1, len(parts) + 1):
                yield from ("/".join(parts[start:stop]), "/".join(map(stem, parts[start:stop])))
        for file in source.files:
            yield from (_key(file.name), self._below_root(str(file.absolute())).partition("/")[2])


def label_stem(file: Path) -> str:
    """The name without its suffix, which may be double: .nii.gz or .mrk.json."""
    bare = stem(file.name)
    return bare if bare != file.name else LABEL_SUFFIX.sub("", file.name, count=1)


def scan_name(file: Path, folder: Path) -> str:
    """The id of a label file's scan, where nothing else gives it: `a` for `a_mask_reader2.nii.gz` or `a/R.mrk.json`."""
    name = READER.sub("", label_stem(file)).strip("._- ")
    if _is_description(words(name), ()) and file.parent != folder:
        return file.parent.name
    return re.sub(rf"([._ -]+({MASK_WORDS.pattern}))+$", "", name, flags=re.IGNORECASE) or label_stem(file)


@lru_cache(maxsize=4096)
def _is_role(word: str) -> bool:
    return bool(MASK_WORDS.fullmatch(word) or IMAGE_WORDS.fullmatch(word))


def _core(name: list[str]) -> str:
    return " ".join(word for word in name if not _is_role(word))


def _is_description(name: list[str], extras: Sequence[str]) -> bool:
    """Whether words say what was marked. If they begin with a number, they rather name another scan."""
    known = {word for extra in extras for word in words(extra)}
    if name and name[0].isdigit():
        return False
    return all(word in known or meaning(word) != "unknown" for word in name)


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(name.replace("\\", "/")).replace("\\", "/")).casefold()
