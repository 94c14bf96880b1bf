"""Seeded Redis commands, valid and not, whose outcome does not depend on when they run.

Nothing expires during a run. An expiry is in the past, or at a fixed time centuries ahead, or at a
distance from now that differs from every other by more than a run can last.
"""

import platform
import random

PASSWORD = "open sesame"
FIXED_TIMES_FROM_SECOND = 8_000_000_000
MAX_WORDS_BEFORE_LOGIN = 10
WHOLE_SCAN = ["COUNT", "10000"]

# The last two look like the way in which keys of other databases are stored.
KEYS = ["a", "b", "ab", "n", "f", "", "k:1", "k[1]*", "x\r\n\0y", b"\xff\x01a", b"\xff"]
INTEGERS = [0, 1, -1, 2, 7, -3, 10, 4096, 2**63 - 1, -(2**63), 2**63 - 2, 2**63, "+1", "01", "-0"]
FLOATS = ["0.5", "-1.25", "3.0e3", ".5", "5.", "0x1.8p1", "0x10", "inf", "-Infinity", "nan", "1e"]
FLOATS += ["1e99999", "1e-99999", "0e99999999999999999999", " 1", "1 ", ".", "0x", "1.2.3", "--1"]
# Elsewhere Redis's long double is of another size, and only sums that need no rounding agree.
HAS_80_BIT_FLOATS = platform.machine() == "x86_64"
ROUNDED_FLOATS = ["0.1", "0.2", "1e-17", "-5e-18", "1.1e4932", "-1.1e4932", "4e-4951", "1e-4951"]
# None of these is a time that would come during a run.
JUNK = ["", "junk", "nx", "XX", "get", "-1", "0", "1.5", "a\r\nb", "z" * 200, 2**63 - 1000]
PATTERN_PARTS = [*"**??abk:1[]^-\\", "[a-c]", "[^a]", "[z-a]", "\\[", "\\*"]


def encode(word):
    return word if isinstance(word, bytes) else str(word).encode()


class RandomCommands:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.distances = iter(self.random.sample(range(1, 1_000_000), 20_000))

    def pipeline(self):
        """Some requests, each a list of bytes, after which the connection is still logged in."""
        if self.random.randrange(12) == 0:
            # These go alone, since Redis drops a logged-out client that has many replies waiting.
            stranger = self.pick(["GET", "a"], ["EXEC"], ["NOPE"], ["GET"], self.login())
            requests = [["RESET"], stranger, ["AUTH", PASSWORD]]
        else:
            requests = [one for _ in range(self.pick(1, 1, 3, 12)) for one in self.step()]
        return [list(map(encode, request)) for request in requests]

    def step(self):
        match self.random.randrange(40):
            case 0 | 1 | 2:
                return [["WATCH", *self.several(self.key)]]
            case 3 | 4 | 5:
                body = [one for _ in range(self.random.randrange(5)) for one in self.command()]
                return [["MULTI"], *body, [self.pick("EXEC", "EXEC", "EXEC", "DISCARD")]]
            case 6:
                return [self.spoil([self.pick("MULTI", "EXEC", "EXEC", "DISCARD", "UNWATCH")])]
        return self.command()

    def command(self):
        kinds = [self.string, self.counter, self.keyspace, self.expiry, self.connection]
        request = self.spoil(self.random.choices(kinds, [8, 3, 4, 4, 2])[0]())
        name = request[0]
        request[0] = self.pick(name, name, name.lower(), name.title())
        if name == "SET" and len(request) > 3:
            # Redis counts a key that was born expired until something looks at it.
            return [request, ["EXISTS", request[1]]]
        return [request]

    def spoil(self, request):
        if request[:3] == ["CONFIG", "SET", "maxmemory"]:
            return request  # Junk could be a size, and only Redis takes a size of 0.
        match self.random.randrange(24):
            case 0 if len(request) > 1:
                return request[:-1]
            case 1:
                return [*request, self.pick(*JUNK)]
            case 2 if len(request) > 1:
                request[self.random.randrange(1, len(request))] = self.pick(*JUNK)
        return request

    def string(self):
        key, value = self.key(), self.value()
        pairs = [word for _ in range(self.pick(1, 2, 3)) for word in (self.key(), self.value())]
        lcs_options = self.options(["LEN"], ["IDX"], ["WITHMATCHLEN"], ["MINMATCHLEN", 2])
        set_options = self.options(["NX"], ["XX"], ["GET"], ["KEEPTTL"], *self.lifetimes())
        return self.pick(
            ["SET", key, value],
            ["SET", key, value, *set_options],
            ["SET", key, value, *set_options],
            ["GET", key],
            ["GETEX", key, *self.options(["PERSIST"], *self.lifetimes())],
            [self.pick("GETDEL", "STRLEN"), key],
            [self.pick("GETSET", "SETNX", "APPEND"), key, value],
            ["SETEX", key, self.distance(1), value],
            ["PSETEX", key, self.distance(1000), value],
            [self.pick("MSET", "MSETNX"), *pairs],
            ["MGET", *self.several(self.key)],
            [self.pick("GETRANGE", "SUBSTR"), key, self.index(), self.index()],
            ["SETRANGE", key, self.pick(0, 1, 5, 40, -1, 2**29), value],
            ["LCS", key, self.key(), *lcs_options],
        )

    def counter(self):
        key = self.pick("n", self.key())
        return self.pick(
            [self.pick("INCR", "DECR"), key],
            [self.pick("INCRBY", "DECRBY"), key, self.pick(*INTEGERS)],
            ["INCRBYFLOAT", self.pick("f", key), self.float()],
        )

    def keyspace(self):
        key = self.key()
        if self.random.randrange(30) == 0:
            return [self.pick("FLUSHDB", "FLUSHALL"), *self.options(["SYNC"], ["async"])]
        filters = [["MATCH", self.pattern()], ["TYPE", self.pick("string", "STRING", "hash")]]
        return self.pick(
            [self.pick("DEL", "UNLINK", "EXISTS", "TOUCH"), *self.several(self.key)],
            ["TYPE", key],
            [self.pick("RENAME", "RENAMENX"), key, self.key()],
            ["COPY", key, self.key(), *self.options(["REPLACE"], ["DB", self.database()])],
            ["MOVE", key, self.database()],
            [self.pick("RANDOMKEY", "DBSIZE")],
            ["KEYS", self.pattern()],
            ["SCAN", self.pick(0, 0, 0, 0, 2**64, " 0", "-"), *WHOLE_SCAN, *self.options(*filters)],
        )

    def expiry(self):
        key, conditions = self.key(), self.options(["NX"], ["XX"], ["GT"], ["lt"])
        report = [self.pick("TTL", "PTTL", "EXPIRETIME", "PEXPIRETIME"), key]
        return self.pick(
            ["EXPIRE", key, self.distance(1), *conditions],
            ["PEXPIRE", key, self.distance(1000), *conditions],
            ["EXPIREAT", key, self.moment(1), *conditions],
            ["PEXPIREAT", key, self.moment(1000), *conditions],
            ["PERSIST", key],
            report,
            report,
            report,
        )

    def connection(self):
        return self.pick(
            ["PING"],
            [self.pick("PING", "ECHO"), self.value()],
            ["SELECT", self.database()],
            ["HELLO", self.pick(2, 3)],
            self.login(),
            ["CLIENT", *self.pick(["GETNAME"], ["SETNAME", self.name()], ["NOPE"])],
            ["CONFIG", "GET", self.pick("appendonly", "SAVE", "databas[e]?", "proto-max-b*", "no")],
            ["CONFIG", "SET", *self.pick(["maxmemory", "lots"], ["databases", "x"], ["no", "x"])],
            ["COMMAND", "GETKEYS", *self.pick(self.string, self.counter, self.expiry)()],
            ["NOPE", *self.several(self.value)],
        )

    def login(self):
        user, password = self.pick("default", "default", "root"), self.pick(PASSWORD, "wrong")
        options = self.options(["AUTH", user, password], ["SETNAME", self.name()])
        del options[MAX_WORDS_BEFORE_LOGIN - 2 :]
        return self.pick(
            ["AUTH", password], ["AUTH", user, password], ["HELLO", self.pick(2, 3, 4), *options]
        )

    def lifetimes(self):
        relative = [["EX", self.distance(1)], ["PX", self.distance(1000)]]
        return [*relative, ["EXAT", self.moment(1)], ["pxat", self.moment(1000)]]

    def distance(self, units_per_second):
        if self.random.randrange(6) == 0:
            return self.pick(0, -5, 2**63 - 1, -(2**63), "soon")
        return next(self.distances) * 1000 * units_per_second

    def moment(self, units_per_second):
        if self.random.randrange(6) == 0:
            return self.pick(0, 1, -5, 2**63 - 1000, -(2**63))
        return FIXED_TIMES_FROM_SECOND * units_per_second + self.pick(0, 1, 499, 500, 1000)

    def key(self):
        return self.pick(*KEYS)

    def value(self):
        letters = "".join(self.random.choices("abc", k=self.random.randrange(12)))
        blob = self.random.randbytes(self.pick(3, 30, 300))
        return self.pick(letters, letters, blob, self.pick(*INTEGERS), self.float())

    def float(self):
        if not HAS_80_BIT_FLOATS:
            return self.pick("1", "-2", "inf", "nan", "1e")
        drawn = f"{self.random.uniform(-10, 10)}e{self.random.randrange(-20, 20)}"
        return self.pick(drawn, self.pick(*FLOATS), self.pick(*ROUNDED_FLOATS))

    def index(self):
        return self.pick(self.random.randrange(-14, 14), self.pick(*INTEGERS))

    def database(self):
        return self.pick(0, 0, 0, 0, 1, 1, 15, 16, -1, 2**31)

    def name(self):
        return self.pick("web-1", "", "two words", "é")

    def pattern(self):
        return "".join(self.random.choices(PATTERN_PARTS, k=self.pick(0, 1, 2, 2, 3, 5)))

    def options(self, *choices):
        chosen = self.random.choices(choices, k=self.pick(0, 1, 1, 1, 2, 2, 3))
        return [word for option in chosen for word in option]

    def several(self, draw):
        return [draw() for _ in range(self.pick(1, 1, 2, 4))]

    def pick(self, *choices):
        return self.random.choice(choices)
