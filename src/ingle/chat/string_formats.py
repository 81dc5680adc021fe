"""The values of JSON Schema's `format` that are enforced, as patterns. Others, such as "path", are annotations."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # the multiples of four from 04 to 96
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{_CLOCK})"

_SECONDS = r"\d+(?:\.\d+)?S"
_PERIOD_TIME = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_PERIOD_DATE = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_MAILBOX_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_URI_CHARACTER = rf"(?:[\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"


def _ipv6() -> str:
    """Eight groups, or at most seven around a `::`. The last two may be written as an IPv4 address."""
    forms = [f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        tails = [f"(?:{_GROUP}:){{0,{room - size}}}{last}" for size, last in ((1, _GROUP), (2, _IPV4)) if size <= room]
        forms.append(f"{':'.join([_GROUP] * before)}::" + (f"(?:{'|'.join(tails)})?" if tails else ""))
    return f"(?:{'|'.join(forms)})"


FORMATS = {
    name: f"^{pattern}$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": rf"P(?:{_PERIOD_DATE}(?:{_PERIOD_TIME})?|{_PERIOD_TIME}|\d+W)",
        "email": rf"{_MAILBOX_WORD}(?:\.{_MAILBOX_WORD})*@{_HOST}",
        "hostname": _HOST,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(?://\[[0-9A-Fa-f:.]+\])?{_URI_CHARACTER}*(?:#{_URI_CHARACTER}*)?",
    }.items()
}
