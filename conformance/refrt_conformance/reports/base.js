// What all pages share. Everything from a report enters the document as text, never as markup.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const fill = (id, ...children) => document.getElementById(id).replaceChildren(...children);
const number = (count) => count.toLocaleString("en");
