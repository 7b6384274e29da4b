"""The rules by op. `exporter.driver` says when each table is used, and `passes.decompose` what a rule may ask for."""

from graphport.ir.rules import RuleTable

EARLY_RULES = RuleTable()
LATE_RULES = RuleTable()

early_rule = EARLY_RULES.on
rule = LATE_RULES.on
