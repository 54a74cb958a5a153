"""The attachments' part of copying one session: they go to the target before the rows that refer to them."""

from collections.abc import Collection, Iterable

from turnlog.backends import Backend, WritableAttachments
from turnlog.core.attachments import carry, find_fault, read_checked, summarize
from turnlog.core.attachments.content import require_writable
from turnlog.core.manifest import LastCopy
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import AttachmentNotFoundError, CorruptLogError
from turnlog.jobs.copy.decide import Options


class AttachmentTransfer:
    """Brings one session's attachments to the target, and remembers how that went."""

    def __init__(self, source: Backend, target: Backend, session_id: str, options: Options) -> None:
        self._source, self._target, self._id = source, target, session_id
        self._dry_run, self._recheck = options.dry_run, options.recheck
        self.needed: set[str] = set()  # The digests that the session's logs refer to.
        self.sent: list[AttachmentRef] = []
        self.missing: list[AttachmentRef] = []  # Neither store has these.
        self._newly_held: list[AttachmentRef] = []

    @property
    def shortfall(self) -> str | None:
        """What keeps the target's session from being continued, if anything."""
        return summarize([f"{ref} is missing from the source" for ref in self.missing])

    def bring(self, refs: Iterable[AttachmentRef], known: Collection[AttachmentRef] = ()) -> None:
        """Give the target what it lacks. `known` are the references that the target's session has already."""
        wanted = list(dict.fromkeys(refs))
        if not wanted:
            return
        self.needed = {ref.digest for ref in wanted}
        attachments = self._target.attachments if self._target.exists() else None
        if self._recheck:
            sound = {ref for ref in wanted if attachments and not find_fault(self._target, ref)}
        else:
            stored = attachments.stored(wanted) if attachments else set()
            sound = {ref for ref in wanted if ref.digest in stored}
        # They are all checked first, so that nothing of the session is written if one is damaged.
        available = [ref for ref in wanted if ref not in sound and self._is_in_source(ref)]
        if available and self._target.exists():
            require_writable(self._target)
        if self._dry_run or not isinstance(attachments, WritableAttachments):
            self.sent, self.missing = available, sorted({*wanted} - sound - {*available}, key=str)
            return
        held = {hold.digest for hold in attachments.holds(self._id)} if known else set()
        self._newly_held = [ref for ref in wanted if not (ref in sound and ref in known and ref.digest in held)]
        sent, missing = carry(self._source, self._target, self._id, self._newly_held, recheck=self._recheck)
        # A folder gives a file back its name from the content that it has, so not all that was lacking is sent.
        self.sent = [ref for ref in dict.fromkeys([*sent, *available]) if ref not in missing]
        self.missing = sorted(missing, key=str)

    def confirm(self) -> None:
        """Check them again after the rows are written. Without locks, a rival may have released the session's holds."""
        refs = [ref for ref in self._newly_held if ref not in self.missing]
        if refs and (attachments := self._target.attachments):
            stored = attachments.stored(refs)
            lost = [ref for ref in refs if ref.digest not in stored]
            self.missing += carry(self._source, self._target, self._id, lost).missing

    def _is_in_source(self, ref: AttachmentRef) -> bool:
        try:
            for _ in read_checked(self._source, ref):
                pass
        except AttachmentNotFoundError:
            return False
        except CorruptLogError as error:
            hint = error.hint or "Restore it, or remove it from the source to copy the session without it"
            raise CorruptLogError(error.finding, hint=hint) from None
        return True


def are_as_recorded(source: Backend, target: Backend, session_id: str, last: LastCopy) -> bool:
    """Whether the target still has the attachments that the last copy left it, and the source none that it lacked."""
    if last.attachments is None:  # That copy was made by a turnlog that carried none.
        return False
    if not last.attachments:
        return True
    in_target, in_source = target.attachments, source.attachments
    if not isinstance(in_target, WritableAttachments):
        return False
    held = {AttachmentRef(hold.digest) for hold in in_target.holds(session_id)}
    stored = in_target.stored(held)
    lacking = [ref for ref in held if ref.digest not in stored]
    if len(held) < last.attachments or len(lacking) != last.missing_attachments:
        return False
    return not (lacking and in_source and in_source.stored(lacking))
