"""JUnit XML: a suite for each run, and a test for each goal."""

import re
from collections.abc import Iterator, Mapping
from xml.etree import ElementTree

from pipeline.report.gate import gate
from pipeline.report.model import Report
from pipeline.report.tables import Result, explanations

_ELEMENTS = {"fail": "failure", "inconclusive": "skipped", "error": "error"}
_COUNTS = {"failures": "failure", "skipped": "skipped", "errors": "error"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render(results: Mapping[str, Result], is_gated: bool = False, is_strict: bool = False) -> str:
    root = ElementTree.Element("testsuites", name="pipeline")
    for name, result in results.items():
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for title, verdict, message in [
            *_tests(result),
            *(_gate(result, is_strict) if is_gated else ()),
        ]:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
            if verdict in _ELEMENTS:
                outcome = ElementTree.SubElement(case, _ELEMENTS[verdict], message=message)
                outcome.text = "\n".join([message, *explanations(result)])
            else:
                ElementTree.SubElement(case, "system-out").text = message
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for attribute, tag in _COUNTS.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, "unicode")) + "\n"


def _gate(result: Result, is_strict: bool) -> Iterator[tuple[str, str, str]]:
    if not isinstance(result, str):
        colour, reason = gate(result, is_strict)
        details = getattr(result, "baseline", None) or result
        yield "gate", "pass" if colour == "green" else "fail", f"{reason} {details.summary}"


def _tests(result: Result) -> Iterator[tuple[str, str, str]]:
    if isinstance(result, str):
        yield "run", "error", result
        return
    for goal in result.goals:
        yield goal.name + (f" ({goal.where})" if goal.where else ""), goal.verdict, goal.summary
    if isinstance(result, Report):
        for name, other in (("baseline", result.baseline), *result.other_providers.items()):
            for title, verdict, message in _tests(other) if other else ():
                yield f"{name} {title}", verdict, message
