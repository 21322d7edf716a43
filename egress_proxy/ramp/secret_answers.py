"""Answers the controller's questions about Secrets, on the admin port. Any Pod can reach that port."""

import msgspec

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId
from egress_proxy.model.status.secret_states import KIND, settings_of, state_of, token
from egress_proxy.report.http_server import Reply

MAX_QUESTION = 1 << 17  # bytes; the controller asks about a few hundred at a time


class SecretAnswers:
    def __init__(self) -> None:
        self._tokens: dict[AliasId, list[str]] = {}
        self._questions: dict[str, tuple[Alias, str]] = {}

    def service_changed(self, alias_id: AliasId, service: object, uid: str) -> None:
        for old in self._tokens.pop(alias_id, ()):
            del self._questions[old]
        if isinstance(service, Alias) and service.secrets:
            new = {token(uid, service, setting): (service, setting) for setting, _ in settings_of(service)}
            self._questions |= new
            self._tokens[alias_id] = list(new)

    async def answer(self, facts: Facts, body: bytes) -> Reply:
        """A token that is not ours is left out, so a stranger learns nothing."""
        asked, answers = set(body.decode("latin-1").split()), dict[str, str]()
        for each in self._questions.keys() & asked:
            alias, setting = self._questions[each]
            answers[each] = state_of(facts, alias, setting)
            if each + KIND in asked and (auth := facts.auth(alias)):
                answers[each + KIND] = auth
        return Reply(200, msgspec.json.encode(answers), b"application/json")
