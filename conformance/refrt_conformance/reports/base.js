// What all pages share. Everything from a report enters the document as text, never as markup.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const fill = (id, ...children) => document.getElementById(id).replaceChildren(...children);
const number = (count) => count.toLocaleString("en");
