from dataclasses import asdict, field, replace

from swarmctl.model.encoding.frozen import frozen


@frozen
class Login:
    name: str
    secret: str = field(default="", repr=False)
    tries: int = field(default=0, compare=False)


@frozen
class Guest(Login):
    pass


@frozen
class Nothing:
    pass


def test_records_are_equal_by_their_class_and_compared_fields():
    assert Login("a", "x", 1) == Login("a", "x", 2) and Nothing() == Nothing()
    assert Login("a", "x") not in (Login("a", "y"), Login("b", "x"), Guest("a", "x"), ("a", "x"))
    assert len({Login("a", "x", 1), Login("a", "x", 2), Login("b"), Nothing(), Nothing()}) == 3


def test_a_record_is_a_dataclass_and_prints_no_hidden_field():
    guest = replace(Guest("a", "hunter2"), tries=3)
    assert asdict(guest) == {"name": "a", "secret": "hunter2", "tries": 3}
    assert repr(guest) == "Guest(name='a', tries=3)"
