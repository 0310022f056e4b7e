"""HTML and SVG as a tree, so that no text can become markup."""

from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """In an attribute's name, an underscore is a hyphen, or at the end nothing."""
    names = (key.rstrip("_").replace("_", "-") for key in attributes)
    values = (f"{x:.1f}" if isinstance(x, float) else str(x) for x in attributes.values())
    element = Element(name, dict(zip(names, values, strict=True)))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element
