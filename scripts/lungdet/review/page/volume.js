// One scan in the browser: its grid, which ascends along L, P and S, and the slices that have been fetched.

import { getJson, request } from "./server.js";

const CACHED_SLICES = 120;

export class Volume {
  slices = new Map();
  outlines = {};

  static async open(scan) {
    return Object.assign(new Volume(), { scan }, await getJson(`scans/${scan}/grid`));
  }

  get centre() {
    return this.shape.map((length, axis) => this.place(axis, Math.floor(length / 2)));
  }

  place(axis, index) {
    return this.origin[axis] + index * this.spacing[axis];
  }

  // It may lie outside the grid.
  index(axis, point) {
    return Math.round((point[axis] - this.origin[axis]) / this.spacing[axis]);
  }

  has(axis, index) {
    return index >= 0 && index < this.shape[axis];
  }

  clamped(point) {
    return point.map((mm, axis) => Math.min(Math.max(mm, this.origin[axis]), this.place(axis, this.shape[axis] - 1)));
  }

  // As in the column `slice` of findings.csv.
  sliceNumber(point) {
    const index = point.reduce((sum, mm, axis) => sum + mm * this.slice_of[axis], this.slice_of[3]);
    return this.slice_numbers[Math.round(index)] ?? "–";
  }

  cached(axis, index, slab) {
    return this.slices.get(`${axis}/${index}?slab=${slab}`);
  }

  async fetch(axis, index, slab) {
    const name = `${axis}/${index}?slab=${slab}`;
    const response = await request(`scans/${this.scan}/slices/${name}`);
    this.slices.set(name, new Int16Array(await response.arrayBuffer()));
    if (this.slices.size > CACHED_SLICES) this.slices.delete(this.slices.keys().next().value);
  }

  async loadOutlines() {
    this.outlines = await getJson(`scans/${this.scan}/outlines`);
  }
}
