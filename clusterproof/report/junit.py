"""A report as JUnit XML, one test case a check."""

from xml.etree import ElementTree

from clusterproof.report.model import Report
from clusterproof.report.text import printable, rows

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped", "warn": "system-out"}


def to_junit(report: Report) -> str:
    statuses = [check.status for check in report.checks]
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name=f"clusterproof.{report.target['kind']}",
        tests=str(len(statuses)),
        failures=str(statuses.count("fail")),
        errors=str(statuses.count("error")),
        skipped=str(statuses.count("skip")),
        time=str(report.seconds),
    )
    for check in report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname="clusterproof", name=check.id)
        case.set("time", str(check.seconds))
        if check.status == "pass":
            continue
        detail = ElementTree.SubElement(case, _TAGS[check.status])
        if check.status != "warn":
            detail.set("message", printable(check.summary))
        lines = []
        for finding in report.findings:
            if finding.check == check.id:
                lines.append(printable(f"{finding.severity.upper()} {finding.cause}  {', '.join(finding.hosts)}"))
                lines += [f"  {label}: {text}" for label, text in rows(finding)]
        detail.text = "\n".join(lines)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
