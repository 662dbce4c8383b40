"""Contract tests for built-in and user-written attacks: `check_attack(MyAttack())`."""

from blindprobe.testing.contract import ContractError, check_attack

__all__ = ["ContractError", "check_attack"]
